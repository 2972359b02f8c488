from clarifai.runners.models.model_class import ModelClass


class Shout(ModelClass):
    @ModelClass.method
    def predict(self, text: str) -> str:
        return text.upper()
