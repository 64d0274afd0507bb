"""The raw material of prompts: prose, tasks and questions."""

import re
from pydoc_data.topics import topics

# They ask for new text: a summary ends early, and copying from the prompt flatters drafts.
TASKS = (
    "Write a long tutorial for beginners on this subject, in your own words.",
    "Write a detailed essay on why this matters to working programmers.",
    "Describe at length five mistakes that people make here, with remedies.",
    "Write a long blog post on this subject, with everyday analogies.",
    "Plan a lesson on this subject in detail, with several exercises.",
    "Discuss at length the advantages and the drawbacks of this design.",
    "Write a long story about a student who learns all this.",
    "Write ten interview questions on this subject, each with an answer.",
)

QUESTIONS = (
    "How did the printing press change life in Europe?",
    "Why do some animals migrate, and how do they navigate?",
    "How should I plan a vegetable garden for a family?",
    "What caused the fall of the Roman Empire?",
    "How does the immune system fight off an infection?",
    "What are the best ways to learn a language?",
    "How do stars form, and how do they die?",
    "What should I consider before starting a small business?",
    "How does a message travel across the internet?",
    "What makes a novel worth reading more than once?",
    "How can a city reduce traffic and pollution?",
    "How do I bake good bread at home?",
    "What are the causes and effects of inflation?",
    "How did jazz develop over the last century?",
    "How should a beginner train for a marathon?",
    "What shapes the climate of different regions on Earth?",
    "How do mountains, valleys and islands come to be?",
    "What are the strengths and weaknesses of democracy?",
    "How does sleep affect memory, mood and health?",
    "What would people need to live on Mars?",
    "How did railways change work, trade and travel?",
    "How can a team settle its disagreements well?",
    "What should I see during a week in Japan?",
    "How do engineers design a bridge that lasts?",
)

# Of every length, to bring a question to its size.
CLOSINGS = (
    "",
    "Explain.",
    "Explain fully.",
    "Explain in detail.",
    "Please explain in detail.",
    "Explain it step by step.",
    "Explain in detail, with examples.",
    "Explain in detail, with several examples.",
    "Explain it step by step, with examples.",
    "Explain it step by step, with several examples.",
    "Please explain it step by step, with several examples.",
    "Explain it step by step, and give me several examples.",
    "Please explain it step by step, and give me several examples.",
)


def size(text: str) -> int:
    """Words, digits and marks: much closer to proportional to tokens than characters are."""
    return len(re.findall(r"[^\W\d_]+|\S", text))


def sentences() -> list[str]:
    """The prose of Python's reference manual in order, without its code, tables and repeats."""
    paragraphs = (
        " ".join(paragraph.replace('"', "").replace("*", "").split())
        for topic in topics.values()
        for paragraph in topic.split("\n\n")
    )
    prose = (text for text in paragraphs if re.fullmatch(r"[A-Z][^|=>]{80,}\.", text))
    found = (sentence for text in prose for sentence in re.split(r"(?<=\.) (?=[A-Z])", text))
    # Sentences dense with symbols would make the tokens per word vary from passage to passage.
    return list(dict.fromkeys(text for text in found if size(text) < 1.4 * len(text.split())))
