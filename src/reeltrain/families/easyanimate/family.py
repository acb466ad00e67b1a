from reeltrain.families.family import Family


class EasyAnimate(Family):
    name = "easyanimate"

    @classmethod
    def recognises(cls, source):
        return False
