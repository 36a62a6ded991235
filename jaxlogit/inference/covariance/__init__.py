"""The covariance of an estimate, and the degrees of freedom that go with it."""
