"""The built-in example graph: facts about the world's countries, with a tenth of them held out."""

import random
from itertools import permutations
from typing import NamedTuple

import pyarrow as pa

from bigkge.utils.arrays import create_string_array, create_table

NamedTriple = tuple[str, str, str]

# continent -> region -> "country: capital: a main language"
COUNTRIES_BY_CONTINENT = {
    "Europe": {
        "Northern Europe": "Norway: Oslo: Norwegian; Sweden: Stockholm: Swedish; Denmark: Copenhagen: Danish; "
        "Finland: Helsinki: Finnish; Iceland: Reykjavik: Icelandic; Ireland: Dublin: English; "
        "United Kingdom: London: English; Estonia: Tallinn: Estonian; Latvia: Riga: Latvian",
        "Western Europe": "France: Paris: French; Germany: Berlin: German; Austria: Vienna: German; "
        "Switzerland: Bern: German; Belgium: Brussels: Dutch; Netherlands: Amsterdam: Dutch; "
        "Liechtenstein: Vaduz: German",
        "Southern Europe": "Spain: Madrid: Spanish; Portugal: Lisbon: Portuguese; Italy: Rome: Italian; "
        "Greece: Athens: Greek; Croatia: Zagreb: Croatian; Slovenia: Ljubljana: Slovene; Albania: Tirana: Albanian; "
        "Serbia: Belgrade: Serbian",
        "Eastern Europe": "Poland: Warsaw: Polish; Czechia: Prague: Czech; Slovakia: Bratislava: Slovak; "
        "Hungary: Budapest: Hungarian; Romania: Bucharest: Romanian; Moldova: Chisinau: Romanian; "
        "Bulgaria: Sofia: Bulgarian; Ukraine: Kyiv: Ukrainian",
    },
    "Asia": {
        "Eastern Asia": "China: Beijing: Mandarin; Japan: Tokyo: Japanese; South Korea: Seoul: Korean; "
        "North Korea: Pyongyang: Korean; Mongolia: Ulaanbaatar: Mongolian",
        "South-eastern Asia": "Thailand: Bangkok: Thai; Vietnam: Hanoi: Vietnamese; Laos: Vientiane: Lao; "
        "Cambodia: Phnom Penh: Khmer; Malaysia: Kuala Lumpur: Malay; Brunei: Bandar Seri Begawan: Malay; "
        "Philippines: Manila: Filipino",
        "Southern Asia": "India: New Delhi: Hindi; Pakistan: Islamabad: Urdu; Bangladesh: Dhaka: Bengali; "
        "Nepal: Kathmandu: Nepali; Bhutan: Thimphu: Dzongkha; Iran: Tehran: Persian; Afghanistan: Kabul: Persian",
        "Central Asia": "Kazakhstan: Astana: Kazakh; Uzbekistan: Tashkent: Uzbek; Kyrgyzstan: Bishkek: Kyrgyz; "
        "Tajikistan: Dushanbe: Tajik; Turkmenistan: Ashgabat: Turkmen",
        "Western Asia": "Saudi Arabia: Riyadh: Arabic; Iraq: Baghdad: Arabic; Jordan: Amman: Arabic; "
        "Lebanon: Beirut: Arabic; Oman: Muscat: Arabic; Qatar: Doha: Arabic; Turkey: Ankara: Turkish; "
        "Armenia: Yerevan: Armenian",
    },
    "Africa": {
        "Northern Africa": "Egypt: Cairo: Arabic; Libya: Tripoli: Arabic; Tunisia: Tunis: Arabic; "
        "Algeria: Algiers: Arabic; Morocco: Rabat: Arabic; Sudan: Khartoum: Arabic",
        "Western Africa": "Nigeria: Abuja: English; Ghana: Accra: English; Liberia: Monrovia: English; "
        "Senegal: Dakar: French; Guinea: Conakry: French; Togo: Lome: French; Benin: Porto-Novo: French; "
        "Cape Verde: Praia: Portuguese",
        "Middle Africa": "Cameroon: Yaounde: French; Gabon: Libreville: French; Chad: N'Djamena: French; "
        "Central African Republic: Bangui: French; Angola: Luanda: Portuguese",
        "Eastern Africa": "Kenya: Nairobi: Swahili; Tanzania: Dodoma: Swahili; Uganda: Kampala: English; "
        "Ethiopia: Addis Ababa: Amharic; Somalia: Mogadishu: Somali; Zambia: Lusaka: English; "
        "Zimbabwe: Harare: English; Mozambique: Maputo: Portuguese",
    },
    "the Americas": {
        "Central America": "Mexico: Mexico City: Spanish; Guatemala: Guatemala City: Spanish; "
        "Honduras: Tegucigalpa: Spanish; Nicaragua: Managua: Spanish; Costa Rica: San Jose: Spanish; "
        "Panama: Panama City: Spanish; Belize: Belmopan: English",
        "the Caribbean": "Cuba: Havana: Spanish; Jamaica: Kingston: English; Haiti: Port-au-Prince: French; "
        "Dominican Republic: Santo Domingo: Spanish; Bahamas: Nassau: English; Barbados: Bridgetown: English",
        "South America": "Brazil: Brasilia: Portuguese; Argentina: Buenos Aires: Spanish; Chile: Santiago: Spanish; "
        "Peru: Lima: Spanish; Colombia: Bogota: Spanish; Ecuador: Quito: Spanish; Uruguay: Montevideo: Spanish; "
        "Venezuela: Caracas: Spanish; Suriname: Paramaribo: Dutch",
    },
    "Oceania": {
        "the Pacific": "Australia: Canberra: English; New Zealand: Wellington: English; Fiji: Suva: English; "
        "Papua New Guinea: Port Moresby: English; Samoa: Apia: Samoan; Vanuatu: Port Vila: Bislama",
    },
}
HELD_OUT_FRACTION = 0.05  # for each of valid and test


class Country(NamedTuple):
    name: str
    capital: str
    language: str


def generate_example_splits() -> dict[str, list[NamedTriple]]:
    # Of the methods of a seeded generator, only random() gives the same values in every version of Python.
    generator = random.Random(0)
    splits: dict[str, list[NamedTriple]] = {"train": [], "valid": [], "test": []}
    for triple in _generate_triples():
        scaled_sample = generator.random() / HELD_OUT_FRACTION
        if scaled_sample < 1:
            splits["valid"].append(triple)
        elif scaled_sample < 2:
            splits["test"].append(triple)
        else:
            splits["train"].append(triple)
    return splits


def create_example_tables() -> dict[str, pa.Table]:
    table_by_split = {}
    for split, triples in generate_example_splits().items():
        heads, relations, tails = map(create_string_array, zip(*triples, strict=True))
        table_by_split[split] = create_table(head=heads, relation=relations, tail=tails)
    return table_by_split


def _generate_triples() -> list[NamedTriple]:
    """Return every triple. Most are implied by others, so a model can predict those that are held out."""
    triples: list[NamedTriple] = []
    for continent, regions in COUNTRIES_BY_CONTINENT.items():
        for region, listing in regions.items():
            triples.append((region, "part_of", continent))
            countries = [Country(*entry.split(": ")) for entry in listing.split("; ")]
            for country in countries:
                triples += _generate_country_triples(country, region, continent)
            for country, other_country in permutations(countries, 2):
                triples.append((country.name, "region_has_city", other_country.capital))
                triples.append((other_country.capital, "region_has_country", country.name))
    return triples


def _generate_country_triples(country: Country, region: str, continent: str) -> list[NamedTriple]:
    triples = [
        (country.name, "has_capital", country.capital),
        (country.capital, "capital_of", country.name),
        (region, "has_country", country.name),
        (region, "has_city", country.capital),
        (country.language, "spoken_in", country.name),
    ]
    for entity in (country.name, country.capital):
        triples.append((entity, "in_region", region))
        triples.append((entity, "in_continent", continent))
        triples.append((entity, "speaks", country.language))
    return triples
