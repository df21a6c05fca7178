"""The tuner, its stored timings, and the fit of the planner's cost model to them."""
