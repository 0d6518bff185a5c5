"""This module bounds a search by counting its steps, so that its result does not depend on the machine."""


class TooManyStepsError(Exception):
    pass


class StepBudget:
    def __init__(self, max_steps: int) -> None:
        self._steps_left = max_steps

    def spend(self, num_steps: int) -> None:
        """Raises TooManyStepsError once more steps are spent than the budget has."""
        self._steps_left -= num_steps
        if self._steps_left < 0:
            raise TooManyStepsError
