# Worker processes do not import a package's `__main__`, so what they run cannot live here.
from benchmarks.optimizers.race import main

raise SystemExit(main())
