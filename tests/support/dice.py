"""The random choices of the seeded fuzzers."""

import random


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability
