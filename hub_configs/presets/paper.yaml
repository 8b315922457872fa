# Each recipe as its paper describes it. The recipes are written at these sizes, so nothing changes.
model: {}
