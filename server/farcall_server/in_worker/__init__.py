"""What runs inside a worker process, and in the template that workers fork from."""
