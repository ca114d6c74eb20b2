"""What runs the requests of a session, in a worker or in process."""
