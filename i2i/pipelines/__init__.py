"""Applications of the runtime: batches of files, video and live cameras."""
