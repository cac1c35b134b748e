"""Properties of an asset that are inferred from its history: sensor roles, scaling, context effects, modes, trends."""
