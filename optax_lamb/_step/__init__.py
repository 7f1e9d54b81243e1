"""Turns an optimizer's formula into an Optax transform.

`rule.py` defines the formula's methods, and puts the codecs around them. `schedules.py` takes the
leaves through those stages, in the order that suits each platform. `driver.py` reads the state
before that, and writes it afterwards.
"""
