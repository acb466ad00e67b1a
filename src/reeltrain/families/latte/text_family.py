from reeltrain.families.family import Family


class LatteText(Family):
    name = "lattetext"

    @classmethod
    def recognises(cls, source):
        return False
