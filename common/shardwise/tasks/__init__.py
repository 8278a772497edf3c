"""`shardwise predict`: a module for each kind of run, which works from the run folder alone."""
