"""Running a model: the embedding API and the engines. No torch."""
