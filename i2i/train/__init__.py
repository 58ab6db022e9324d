"""Training. The functions here are public; they import torch when they are called."""

from i2i.train.api import TrainingResult, resume_training, train_model

__all__ = ["TrainingResult", "resume_training", "train_model"]
