"""The built-in fields under their public names, where each is also a `sennit.Field` with all of its methods."""

from sennit.compat.field import Field
from sennit.data.fields.chat.field import ChatField as CoreChatField
from sennit.data.fields.chat.seq2seq import Seq2SeqField as CoreSeq2SeqField
from sennit.data.fields.image.field import ImageField as CoreImageField
from sennit.data.fields.preferences.field import PairField as CorePairField
from sennit.data.fields.regions.field import RegionsField as CoreRegionsField
from sennit.data.fields.tabular.array import ArrayField as CoreArrayField
from sennit.data.fields.tabular.category import CategoryField as CoreCategoryField
from sennit.data.fields.tabular.date import DateField as CoreDateField
from sennit.data.fields.tabular.number import NumberField as CoreNumberField
from sennit.data.fields.targets.answers import AnswersField as CoreAnswersField
from sennit.data.fields.targets.label import LabelField as CoreLabelField
from sennit.data.fields.targets.quantity import TargetField as CoreTargetField
from sennit.data.fields.text.field import TextField as CoreTextField
from sennit.data.fields.text.masked_text import MaskedTextField as CoreMaskedTextField
from sennit.data.fields.text.sentence_pairs import SentencePairsField as CoreSentencePairsField


class AnswersField(CoreAnswersField, Field):
    __doc__ = CoreAnswersField.__doc__


class ArrayField(CoreArrayField, Field):
    __doc__ = CoreArrayField.__doc__


class CategoryField(CoreCategoryField, Field):
    __doc__ = CoreCategoryField.__doc__


class ChatField(CoreChatField, Field):
    __doc__ = CoreChatField.__doc__


class DateField(CoreDateField, Field):
    __doc__ = CoreDateField.__doc__


class ImageField(CoreImageField, Field):
    __doc__ = CoreImageField.__doc__


class LabelField(CoreLabelField, Field):
    __doc__ = CoreLabelField.__doc__


class MaskedTextField(CoreMaskedTextField, Field):
    __doc__ = CoreMaskedTextField.__doc__


class NumberField(CoreNumberField, Field):
    __doc__ = CoreNumberField.__doc__


class PairField(CorePairField, Field):
    __doc__ = CorePairField.__doc__


class RegionsField(CoreRegionsField, Field):
    __doc__ = CoreRegionsField.__doc__


class SentencePairsField(CoreSentencePairsField, Field):
    __doc__ = CoreSentencePairsField.__doc__

    def for_prediction(self) -> CoreTextField:
        return self.as_text_field(TextField)


class Seq2SeqField(CoreSeq2SeqField, Field):
    __doc__ = CoreSeq2SeqField.__doc__


class TargetField(CoreTargetField, Field):
    __doc__ = CoreTargetField.__doc__


class TextField(CoreTextField, Field):
    __doc__ = CoreTextField.__doc__
