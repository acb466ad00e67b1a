from reeltrain.families.family import Family


class Latte(Family):
    name = "latte"

    @classmethod
    def recognises(cls, source):
        return False
