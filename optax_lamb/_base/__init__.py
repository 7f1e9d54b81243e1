"""What everything else builds on: dtypes and rounding, random bits, trees and argument checks."""
