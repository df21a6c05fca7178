"""Times the planner's candidates on a GPU."""

from planner.tuner import main

if __name__ == "__main__":
    raise SystemExit(main())
