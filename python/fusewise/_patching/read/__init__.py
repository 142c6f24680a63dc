"""From a function's source to what its stretches of known code compute."""
