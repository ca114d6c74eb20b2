"""Run tensor programs on another machine as if the call were local."""
