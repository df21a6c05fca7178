"""Fits the planner's cost model to the tuner's timings."""

from planner.fitting import main

if __name__ == "__main__":
    main()
