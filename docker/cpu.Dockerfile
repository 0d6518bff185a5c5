# This image runs the server on a CPU. See docs/guides/deploying.md.
#   docker build -f docker/cpu.Dockerfile --build-arg TORCH_INDEX=URL -t compile-engine:cpu .
FROM python:3.11-slim-bookworm

# The kernels and each model's subgraphs are compiled at run time, for the CPU that runs them.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -r /var/lib/apt/lists/*

# The index of torch's CPU build. The default build brings several GB of CUDA libraries.
ARG TORCH_INDEX
COPY constraints.txt /src/
RUN pip install --no-cache-dir --no-deps --constraint /src/constraints.txt \
    --index-url "${TORCH_INDEX:?must be the package index of the CPU build of torch}" torch
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[images]' && rm -r /src

# Code is loaded from the compile cache, so only this user may write to it. A new volume takes over this owner.
RUN useradd --uid 1000 --user-group --create-home engine && install --directory --owner engine --group engine /cache
ENV COMPILE_ENGINE_CACHE=/cache/compile_engine \
    HF_HOME=/cache/huggingface
VOLUME /cache
# By number, which lets Kubernetes verify runAsNonRoot.
USER 1000
WORKDIR /home/engine

EXPOSE 8000
# The port opens when the model is ready, which on a first start is after a download and a compile.
HEALTHCHECK --interval=30s --timeout=10s --start-period=30m \
    CMD ["python", "-c", "import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', 8000, timeout=8); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["compile-engine", "serve", "--host", "0.0.0.0"]
