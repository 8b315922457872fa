# The recipe of the task in task.py.
method: ct_age
training: {global_batch_size: 16, num_train_epochs: 10, learning_rate: 1.0e-3}
