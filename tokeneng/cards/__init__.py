"""Model cards, presets, and the measurements behind them."""
