//! Asof's fault harness, history checkers and simulator.
