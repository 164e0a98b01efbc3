//! Looks through a dataset outside of training: to describe it, check it, stage it, or take it apart.

pub(crate) mod distribution;
pub(crate) mod inspect;
pub(crate) mod probe;
pub(crate) mod sheet;
pub(crate) mod stage;
pub(crate) mod unpack;
pub mod verify;
mod video_advice;
