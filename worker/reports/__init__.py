"""The files that a backtest and an audit write, and the charts and templates that the console shares."""
