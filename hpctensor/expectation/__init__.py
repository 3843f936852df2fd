"""Time series and p-values: seasons, forecasts, expectations from both sides, and empirical nulls. It is all local."""
