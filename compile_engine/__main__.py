from compile_engine.cli import main

raise SystemExit(main())
