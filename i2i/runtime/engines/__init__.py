"""An engine maps a batch of images to a new batch of the same shape and type. See `registry`."""
