//! Looks through a dataset outside of training: to describe it, check it, stage it, or take it apart.

pub mod distribution;
pub mod inspect;
pub mod probe;
pub mod sheet;
pub mod stage;
pub mod unpack;
pub mod verify;
