"""Works on a model that is already fused: describes it, checks it, calibrates it and makes it compact."""
