from reeltrain.families.family import Family


class OpenSora(Family):
    name = "opensora"

    @classmethod
    def recognises(cls, source):
        return False
