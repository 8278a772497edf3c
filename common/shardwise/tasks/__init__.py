"""`shardwise predict` for fields and text, and what it shares with the predictors of images and weather."""
