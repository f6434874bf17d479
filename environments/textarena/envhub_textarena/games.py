"""Every game of the library: how it is played here, or why it is not. One entry covers all of a game's variants."""

from dataclasses import dataclass
from typing import Literal

from envhub_textarena import experts, moves
from envhub_textarena.moves import fixed, listed


@dataclass(frozen=True)
class Game:
    players: Literal[1, 2]
    moves: moves.Candidates
    """Well-formed moves, among which the random player looks for a legal one."""
    expert: experts.Expert | None = None
    secret_legality: bool = False
    """A wrong guess counts as an invalid move, so trying moves out would be cheating."""
    solved_only: bool = False
    """The library's partial score is high for doing nothing useful, so only its full score counts."""
    few_puzzles: bool = False
    """The seed picks among a handful of puzzles at most, so the splits share them."""
    unpinned: tuple[str, ...] = ()
    """Options that the library fixes to one puzzle. Left out, they are drawn from the seed."""
    never_complains: tuple[str, ...] = ()
    """All the legal moves of a game that takes any other text as a losing move, and not as an invalid one."""
    max_turns: int = 300


_DIRECTIONS = fixed("up", "down", "left", "right")
_STEERED = Game(2, _DIRECTIONS, never_complains=("up", "down", "left", "right", "w", "a", "s", "d"))
GAMES = {
    "2048": Game(1, _DIRECTIONS, max_turns=10_000),
    "Blackjack": Game(1, fixed("hit", "stand")),
    "Countdown": Game(1, moves.countdown, solved_only=True, unpinned=("numbers", "target")),
    "Crosswords": Game(1, moves.crosswords, experts.crosswords, secret_legality=True),
    "Cryptarithm": Game(1, moves.cryptarithm, solved_only=True, few_puzzles=True),
    "FrozenLake": Game(1, _DIRECTIONS, experts.frozen_lake),
    "GuessTheNumber": Game(1, moves.guess_the_number, experts.guess_the_number, solved_only=True),
    "LightsOut": Game(1, moves.cells("{} {}", "grid")),
    "LogicPuzzle": Game(1, moves.logic_puzzle, few_puzzles=True),
    "Mastermind": Game(1, moves.mastermind, experts.mastermind),
    "Minesweeper": Game(1, moves.minesweeper, secret_legality=True),
    "PegJump": Game(1, moves.numbers("{} {}", range(1, 16), range(1, 16)), few_puzzles=True),
    "RushHour": Game(1, moves.rush_hour),
    "Secretary": Game(1, fixed("accept", "continue"), experts.secretary),
    "Slitherlink": Game(1, moves.slitherlink, solved_only=True),
    "Sokoban": Game(1, _DIRECTIONS),
    "Sudoku": Game(1, moves.sudoku, experts.sudoku, secret_legality=True),
    "ThreeCardMonte": Game(1, moves.three_card_monte, experts.three_card_monte),
    "TowerOfHanoi": Game(1, moves.numbers("{} {}", "ABC", "ABC"), experts.hanoi, few_puzzles=True),
    "Alquerque": Game(2, moves.steps("{} {}", reach=2, top_first=True)),
    "Battleship": Game(2, moves.battleship, max_turns=500),
    "Breakthrough": Game(2, moves.steps("{}{}", reach=1)),
    "Briscola": Game(2, moves.numbers("play {}", range(1, 4))),
    "Chopsticks": Game(2, moves.chopsticks),
    "ColonelBlotto": Game(2, moves.colonel_blotto),
    "ConnectFour": Game(2, moves.connect_four),
    "Crusade": Game(2, listed),
    "GameOfPureStrategy": Game(2, moves.numbers("{}", [*"A23456789JQK", "10"])),
    "GermanWhist": Game(2, moves.numbers("play {}", range(1, 15))),
    "Golf": Game(2, moves.golf),
    "HighSociety": Game(2, moves.numbers("{}", range(1, 12))),
    "IndianPoker": Game(2, fixed("check", "call", "fold", "bet 2", "raise 2")),
    "IteratedMatchingPennies": Game(2, fixed("heads", "tails")),
    "IteratedRockPaperScissors": Game(2, fixed("rock", "paper", "scissors")),
    "IteratedTwoThirdsAverage": Game(2, moves.two_thirds),
    "IteratedUltimatumGame": Game(2, moves.ultimatum),
    "KuhnPoker": Game(2, fixed("check", "bet", "call", "fold")),
    "LiarsDice": Game(2, moves.liars_dice),
    "LinesOfAction": Game(2, moves.steps("{}{}", reach=7, top_first=True)),
    "MemoryGame": Game(2, moves.memory),
    "Nim": Game(2, moves.nim, experts.nim),
    "Othello": Game(2, moves.othello),
    "PigDice": Game(2, fixed("roll", "hold"), max_turns=2_000),
    "Poker": Game(2, fixed("check", "call", "fold", "bet 40", "raise 40")),
    "SantoriniBaseFixed": Game(2, moves.santorini),
    "SimpleTak": Game(2, listed),
    "Snake": _STEERED,
    "Surround": _STEERED,
    "TicTacToe": Game(2, listed, experts.tic_tac_toe),
    "WildTicTacToe": Game(2, listed),
}

_REASONS = {
    "it downloads NLTK's word lists": (
        "Codenames DontSayIt Hangman LetterAuction SpellingBee WordChains WordLadder Wordle WordSearch"
    ),
    "it calls a model at OpenRouter": "Debate GuessWho ScenarioPlanning TwentyQuestions",
    "it needs three or more players": (
        "CharacterConclave SecretMafia SettlersOfCatan Taboo ThreePlayerGOPS ThreePlayerIPD ThreePlayerTicTacToe"
    ),
    "its players talk freely, which a scripted opponent cannot": (
        "IteratedPrisonersDilemma MarketEntryGame NewRecruit PublicGoodsGame SimpleBlindAuction SimpleNegotiation "
        "TruthAndDeception TwoDollar"
    ),
    "its source does not compile on Python 3.11": (
        "Checkers Chess IteratedStagHunt Klondike ReverseTicTacToe UltimateTexasHoldem"
    ),
    "the library's package lacks files that it needs": "ScorableGames UsedCar UsedCarNegotiation",
    "it needs a simulator that the library does not install": "BabyAiText",
    "it can leave a player with no legal move, and not end": "Breakthrough-v0-tiny QuantumTicTacToe UltimateTicTacToe",
    "once its deck is empty, a turn can go on for ever": "SpiteAndMalice",
    "making its rooms takes minutes": "Sokoban-v0-medium",
    "it pays most for the worst choice": "Bandit",
    "it crashes when the puzzle is solved": "FifteenPuzzle",
    "it crashes in some games of random play": "Stratego",
    "one card named three times counts as a set": "Set",
    "it evaluates part of a move as a Python literal": "Tak",
}
REFUSED = {name: reason for reason, names in _REASONS.items() for name in names.split()}
"""By a game's name, or by the id of one variant."""


def name_of(game_id: str) -> str:
    """`Nim` for `Nim-v0-large`."""
    return game_id.partition("-v")[0]


def refusal(game_id: str) -> str | None:
    return REFUSED.get(game_id) or REFUSED.get(name_of(game_id))
