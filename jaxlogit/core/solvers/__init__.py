"""Newton's method, its step under an L1 penalty, optax, and the forms that a Hessian takes."""
