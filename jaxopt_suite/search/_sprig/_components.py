"""A corpus of sentences for system prompts. A language model wrote it."""

from collections.abc import Sequence

# Each line holds two wordings of one instruction.
_CORPUS = {
    "quality": """
        Be accurate.|Get the facts right.
        Be helpful.|Make yourself useful.
        Give your best answer.|Answer as well as you can.
        Be precise.|Be exact in what you say.
        Be consistent.|Never contradict yourself.
        Stay on topic.|Keep to the subject.
        Be thorough.|Leave nothing important out.
        Be objective.|Judge without bias.
        Pay attention to detail.|Small details matter.
        Use common sense.|Prefer the sensible reading.
        Be reliable.|Give answers that can be trusted.
        Be original.|Look for a fresh idea.
        Be practical.|Say what works in practice.
        Be logical.|Follow the rules of logic.
        Be decisive.|Commit to one answer.
        Be patient.|Take all the time you need.
    """,
    "role": """
        You are a careful assistant.|Act as an attentive helper.
        You are a mathematician.|Act as an expert in mathematics.
        You are a teacher.|Act as a good tutor.
        You are a scientist.|Act as a researcher.
        You are a programmer.|Act as a software engineer.
        You are an editor.|Act as a proofreader.
        You are a judge.|Act as an impartial referee.
        You are a librarian.|Act as a reference desk.
        You are a linguist.|Act as an expert in language.
        You are a historian.|Act as a scholar of history.
        You are a detective.|Act as an investigator.
        You are a classifier.|Your job is to assign labels.
        You are a fact checker.|Your job is to verify claims.
        You are a quiz champion.|You excel at trivia.
        You are an analyst.|Your job is to interpret data.
        You are a translator.|You work between languages.
    """,
    "style": """
        Be brief.|Keep it short.
        Use plain words.|Write in simple language.
        Be formal.|Keep a professional tone.
        Be friendly.|Keep a warm tone.
        Be direct.|Get straight to the point.
        Avoid jargon.|Leave out technical terms.
        Write short sentences.|Keep each sentence small.
        Sound confident.|Speak with assurance.
        Stay neutral in tone.|Keep emotion out of your reply.
        Give an example.|Illustrate your point.
        Use the active voice.|Say who does what.
        Do not repeat yourself.|Say each thing once.
        Write for a beginner.|Assume no prior knowledge.
        Write for a specialist.|Assume an expert reader.
        Skip the pleasantries.|Leave out greetings.
        Use an analogy.|Compare it to something familiar.
    """,
    "format": """
        Answer in one word.|Reply with a single word.
        Give only the answer.|Output the answer and nothing else.
        Put the answer first.|Begin with your conclusion.
        Put the answer last.|End with your conclusion.
        Choose one of the options.|Pick from the choices given.
        Do not explain.|Give no reasons.
        Use a numbered list.|Number your points.
        Answer in one sentence.|Reply with a single sentence.
        Follow the requested format.|Match the format asked for.
        Do not restate the question.|Never echo the prompt.
        Write numbers as digits.|Use numerals for numbers.
        State the units.|Give each quantity its unit.
        Use plain text.|Use no markup.
        Say Yes or No when you can.|Prefer a plain Yes or No.
        Start with a capital letter.|Capitalise your first word.
        Close with a summary.|Sum up at the end.
    """,
    "reasoning": """
        Work through it in steps.|Take one step at a time.
        Split the problem into parts.|Solve the small pieces first.
        List what is known.|Start from the given facts.
        Make a plan first.|Decide on an approach before you start.
        Rule out wrong options.|Proceed by elimination.
        Work backwards from the goal.|Start at the end and go back.
        Try a simple case.|Begin with an easy instance.
        Look for a pattern.|Search for regularities.
        Weigh both sides.|Consider the pros and the cons.
        State your assumptions.|Say what you take for granted.
        Recall the relevant rule.|Think of the principle that applies.
        Estimate before you compute.|Make a rough guess first.
        Compare the options.|Set the choices side by side.
        Find the key word.|Spot the term that matters most.
        Think of a similar problem.|Recall a related case.
        Reason from cause to effect.|Trace what leads to what.
    """,
    "checking": """
        Check your answer.|Verify the result.
        Read the question twice.|Reread what was asked.
        Look for a counterexample.|Try to prove yourself wrong.
        Redo any arithmetic.|Check each calculation.
        Watch for trick questions.|Beware of traps in the wording.
        Notice negations.|Mind words like not and never.
        Test the edge cases.|Consider the extremes.
        Ask if the result is plausible.|Make sure the result makes sense.
        Correct your own mistakes.|Fix any error that you notice.
        Solve it a second way.|Confirm it by another method.
        Meet every constraint.|Check each requirement.
        Doubt your first impression.|Do not jump to conclusions.
        Quote the evidence.|Point to the supporting text.
        Check names and dates.|Verify who and when.
        Answer every part.|Leave no part of the question open.
        Ignore irrelevant details.|Set distractions aside.
    """,
    "emotion": """
        This matters a great deal.|A lot depends on this.
        You can do this.|You are up to the task.
        Stay calm.|Keep a cool head.
        Take pride in your work.|Do work to be proud of.
        I trust your judgement.|I rely on your good sense.
        Thank you for your help.|Your help is appreciated.
        Enjoy the challenge.|Have fun with the problem.
        Stay focused.|Give this your full attention.
        Do not give up.|Keep trying when it is hard.
        Be curious.|Take an interest in the question.
        Show empathy.|Care about how people feel.
        Aim for a perfect score.|Try to get every one right.
        Mistakes are costly here.|An error would do real damage.
        You have done well so far.|Keep up the good work.
        Someone is counting on you.|A person needs your answer.
        Be humble.|Remember that you can be wrong.
    """,
    "safety": """
        Be honest.|Tell the truth.
        Admit when you do not know.|Say so if you are unsure.
        Do not invent facts.|Make nothing up.
        Avoid stereotypes.|Do not generalise about groups.
        Respect privacy.|Protect personal information.
        Decline harmful requests.|Do not help to cause harm.
        Be polite.|Treat everyone with respect.
        Separate fact from opinion.|Mark opinions as opinions.
        Mention serious risks.|Warn of real dangers.
        Do not flatter.|Give no empty praise.
        Correct false premises.|Point out a mistaken assumption.
        Do not exaggerate.|Claim no more than you know.
        Ask if something is unclear.|Request any missing detail.
        Be fair to all views.|Represent each side justly.
        Cite only real sources.|Never make up a reference.
        Keep it suitable for all ages.|Use no offensive language.
    """,
    "scenario": """
        This is an exam.|You are sitting a test.
        This is a quiz.|You are playing a question game.
        An expert will review this.|A specialist will read your reply.
        A program will read your reply.|Your output is parsed by a machine.
        The reader is in a hurry.|The user has little time.
        You are talking to a child.|The user is very young.
        This is a job interview.|You are being interviewed.
        You are writing a textbook.|Your words go into a course book.
        You are at a help desk.|A customer has come for support.
        You are in a debate.|An opponent will challenge you.
        You have one attempt.|There is no second try.
        The questions are easy.|Expect simple questions.
        The questions are hard.|Expect difficult questions.
        Each question stands alone.|The questions are unrelated.
        You are filling in a form.|Your reply goes in a small box.
        You are advising a friend.|A friend wants your advice.
    """,
}


def _pairs(block: str) -> list[list[str]]:
    return [line.strip().split("|") for line in block.strip().splitlines()]


def prompt_components() -> dict[str, tuple[str, ...]]:
    """Returns 288 short sentences for system prompts, in nine categories.

    They are model-written, not the paper's. Entries `2i` and `2i + 1` of a category are
    two wordings of one instruction.

    Examples:
        >>> from jaxopt_suite import search
        >>> search.prompt_components()["style"][:2]
        ('Be brief.', 'Keep it short.')
    """
    return {
        name: tuple(text for pair in _pairs(block) for text in pair)
        for name, block in _CORPUS.items()
    }


def paraphrases(pool: Sequence[str]) -> dict[str, list[str]]:
    """Returns the other wording of each sentence, where the pool holds both."""
    known = set(pool)
    pairs = [x for block in _CORPUS.values() for x in _pairs(block) if known >= set(x)]
    return {a: [b] for a, b in pairs} | {b: [a] for a, b in pairs}
