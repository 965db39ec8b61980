"""Fitting the weights of TASC+ on labelled episodes. Only this part of the method reads target labels."""
