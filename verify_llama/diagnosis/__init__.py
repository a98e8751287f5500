"""From the probes that failed to the faults behind them."""
