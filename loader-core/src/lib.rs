//! The path of a row, from stored files to a batch. It knows nothing of Python or terminals.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`dataset`] | Says which samples exist, and where their members are stored. |
//! | [`rows`] | Says which segments of which samples make each row. |
//! | [`order`] | Says which rows come at which step. |
//! | [`plan`] | Turns a step's rows into reads, with their sizes and costs. |
//! | [`fetch`] | Reads and checks the bytes. No other module reads sample data. |
//! | [`codec`] | Runs the fields on each row, and writes the columns of a batch. |
//! | [`driver`] | Runs these stages on threads, and holds the position. |

pub mod codec;
pub mod dataset;
pub mod driver;
pub mod fetch;
pub mod order;
pub mod plan;
pub mod rows;
mod sized_lru;
