"""The words that name a column's role in a header, and their parsing: `:START_ID` and `head_id:token` name the head."""

import re
import unicodedata
from enum import IntEnum
from functools import cache
from typing import NamedTuple

MAX_HEADER_NAME_LENGTH = 60

# These words are a header wherever they occur together, and are the roles that --columns accepts.
ROLE_BY_STANDARD_NAME = {
    "head": "head",
    "subject": "head",
    "source": "head",
    "relation": "relation",
    "predicate": "relation",
    "tail": "tail",
    "object": "tail",
    "target": "tail",
    "label": "label",
    "text": "text",
    "mention": "text",
    "sentence": "text",
    "score": "score",
}

# Each item is the head words and the tail words of one naming convention.
ENTITY_WORD_FAMILIES = (
    (
        "subject subj sub sbj subjekt sujet sujeto sujeito soggetto onderwerp podmiot özne субъект 主语 主体 主語 주어",
        "object obj objekt objet objeto oggetto voorwerp obiekt nesne объект 宾语 客体 目的語 목적어",
    ),
    (
        "head kopf tête cabeza cabeça testa голова 头 頭",
        "tail schwanz queue cola cauda coda хвост 尾",
    ),
    (
        "source src origin quelle origine origen origem fuente fonte sorgente bron källa źródło kaynak источник 源 起点"
        " 始点",
        "target tgt trg dst dest destination ziel cible destino objetivo alvo destinazione doel mål cel hedef цель 目标"
        " 终点 終点",
    ),
    ("from start von de desde da van från от", "to end nach zu ende vers hacia hasta para naar till до"),
    ("left lhs", "right rhs"),
)
WEAK_FAMILY_INDICES = (2, 3)  # `source` and `start`
# These name an entity only with a qualifier, as in `x_id`, `node1` or `entity_a`.
SUFFIX_WORD_FAMILIES = (("x", "y"), ("1", "2"), ("a", "b"), ("u", "v"))
RELATION_WORDS = (
    "relation relations relationship rel predicate pred metaedge beziehung prädikat relación relação relazione relatie"
    " relacja ilişki prédicat predicado predicato predicaat predikat отношение связь предикат 关系 關係 関係 谓语 谓词"
    " 述語 관계 서술어"
)
GENERIC_RELATION_WORDS = (
    "type etype edge link interaction property prop verb kind typ art kante tipo lien verbe verbo тип 类型 属性"
)
TEXT_WORDS = "text mention sentence context pattern path satz phrase texte texto frase testo текст 句子 文本"
SCORE_WORDS = "score confidence probability prob logit"
# A column with such a name is never taken for the relation.
METADATA_WORDS = (
    "id index idx key row weight value rating count distance cost length time timestamp date year gewicht poids peso"
)
# These say what a column holds, but not its role. They make a first row suspect, and map no column.
CATEGORY_WORDS = (
    "name entity node item concept term thing attribute action effect category class role person user author actor"
    " company organization product movie paper place location city country drug compound disease gene protein"
    " entität attribut eigenschaft aktion wert ort firma nom entité propriété valeur personne lieu nombre entidad"
    " atributo propiedad acción valor persona lugar имя сущность атрибут свойство действие значение персона место"
    " 实体 名称 值 属性值 人物 地点"
)
INITIALS = {"h": "head", "s": "head", "r": "relation", "p": "relation", "t": "tail", "o": "tail"}

NEUTRAL_QUALIFIERS = "entity ent node vertex concept item term arg entität knoten entité nœud entidad entidade nodo"
NEUTRAL_QUALIFIERS += " entità сущность 实体 實體 节点"
ID_QUALIFIERS = "id ids idx index key uri iri curie mid qid cui"
NAME_QUALIFIERS = "name label title nom nombre nome 名称"
RELATION_QUALIFIERS = "edge type typ tipo de 类型"
# RecBole, Neo4j and Neptune write a column's data type after a colon.
DATA_TYPE_PATTERN = re.compile(r":(?:token|float|string|int|long|double)(?:_seq)?$|\(.*\)$", re.IGNORECASE)
GENERATED_NAME_PATTERN = re.compile(r"(?:|column|col|field|var|spalte|unnamed|[cfvx])(\d+)")


class Specificity(IntEnum):
    """Among several columns for one role, the one with the lowest value is used."""

    PLAIN = 0  # `head`
    ID = 1  # `head_id`
    NAME = 2  # `head_name`
    GENERIC = 3  # `type`, which may be the relation if no other column is
    INITIAL = 4  # `h`, which is also a plausible name


class HeaderWord(NamedTuple):
    role: str  # or "metadata"
    specificity: Specificity
    family_index: int = 0  # a head and a tail of one naming convention have the same index


class WordPattern(NamedTuple):
    pattern: re.Pattern[str]
    word: HeaderWord


def normalize_header_name(name: str) -> str:
    return name.strip().lower()


def parse_header_word(name: str) -> HeaderWord | None:
    """Return the meaning of the column name `name`, or None if it has no known meaning."""
    if len(name) > MAX_HEADER_NAME_LENGTH or "/" in name:
        return None
    untyped_name = DATA_TYPE_PATTERN.sub("", name.strip())
    # Neo4j's `personId:START_ID` has its role after the colon.
    letters = _fold_letters(untyped_name.rpartition(":")[2])
    return next((item.word for item in _compile_word_patterns() if item.pattern.fullmatch(letters)), None)


def is_index_name(name: str) -> bool:
    """Return whether `name` is what pandas or R writes above a column of row numbers."""
    return _fold_letters(name) in ("", "unnamed0")


def is_weight_name(name: str) -> bool:
    """Return whether `name` is `weight`, in any letter case and with or without a data type, as in `weight:float`."""
    return DATA_TYPE_PATTERN.sub("", normalize_header_name(name)) == "weight"


def is_weak_entity_word(word: HeaderWord) -> bool:
    """Return whether `word` also names a provenance or a period, as `source`, `start` and `end` do."""
    return word.specificity == Specificity.PLAIN and word.family_index in WEAK_FAMILY_INDICES


def is_column_name(name: str) -> bool:
    """Return whether `name` is a header word other than an initial, or a category such as `person`."""
    word = parse_header_word(name)
    if word:
        return word.specificity != Specificity.INITIAL
    return re.fullmatch(_join_alternatives(CATEGORY_WORDS), _fold_letters(name)) is not None


def are_generated_names(names: list[str]) -> bool:
    """Return whether `names` only number the columns, as `0,1,2` and `V1,V2,V3` do."""
    matches = [GENERATED_NAME_PATTERN.fullmatch(_fold_letters(name)) for name in names]
    numbers = [match[1] if match else None for match in matches]
    return any(numbers == [str(start + offset) for offset in range(len(names))] for start in (0, 1))


def _fold_letters(text: str) -> str:
    """Return the letters and digits of `text`, in lower case and without accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.casefold())))


def _join_alternatives(words: str) -> str:
    return f"(?:{'|'.join(map(_fold_letters, words.split()))})"


@cache
def _compile_word_patterns() -> list[WordPattern]:
    """Return patterns for the output of `_fold_letters`. The first match applies."""
    patterns = []

    def add_pattern(pattern: str, role: str, specificity: Specificity, family_index: int = 0) -> None:
        patterns.append(WordPattern(re.compile(pattern), HeaderWord(role, specificity, family_index)))

    for initial, role in INITIALS.items():
        add_pattern(initial, role, Specificity.INITIAL)
    add_pattern("e1", "head", Specificity.INITIAL)
    add_pattern("e2", "tail", Specificity.INITIAL)
    add_pattern("label", "label", Specificity.PLAIN)
    add_pattern(_join_alternatives(TEXT_WORDS), "text", Specificity.PLAIN)
    add_pattern(_join_alternatives(SCORE_WORDS), "score", Specificity.PLAIN)
    add_pattern(_join_alternatives(METADATA_WORDS), "metadata", Specificity.PLAIN)

    qualifiers = ""
    for specificity, added_qualifiers in (
        (Specificity.PLAIN, NEUTRAL_QUALIFIERS),
        (Specificity.ID, ID_QUALIFIERS),
        (Specificity.NAME, NAME_QUALIFIERS),
    ):
        qualifiers += f" {added_qualifiers}"
        qualifier = _join_alternatives(qualifiers)
        families = (*ENTITY_WORD_FAMILIES, ("h s", "t o"), *SUFFIX_WORD_FAMILIES)
        for family_index, family in enumerate(families):
            lookahead = "(?=...)" if family in SUFFIX_WORD_FAMILIES else ""
            for role, words in zip(("head", "tail"), family, strict=True):
                pattern = f"{lookahead}{qualifier}*{_join_alternatives(words)}{qualifier}*"
                add_pattern(pattern, role, specificity, family_index)
        qualifier = _join_alternatives(f"{qualifiers} {RELATION_QUALIFIERS}")
        add_pattern(f"{qualifier}*{_join_alternatives(f'{RELATION_WORDS} r p')}{qualifier}*", "relation", specificity)

    add_pattern("(?:edge|link|interaction)(?:id|index|key)", "metadata", Specificity.PLAIN)
    generic_qualifier = _join_alternatives(f"{ID_QUALIFIERS} {NAME_QUALIFIERS} {RELATION_QUALIFIERS}")
    add_pattern(f"{_join_alternatives(GENERIC_RELATION_WORDS)}{generic_qualifier}*", "relation", Specificity.GENERIC)
    return patterns
