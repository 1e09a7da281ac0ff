"""Steps, their schedule, and stopping between them."""
