"""Deep FlexQP: learned parameters for the ADMM, their training and a certificate."""
