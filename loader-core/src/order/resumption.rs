//! Fits a saved state to data that has changed in a way that a run can follow: by an append, or by becoming a blend.

use loader_base::{Result, ensure};

use super::blend::BlendOrder;
use super::buckets::SavedWindow;
use super::{ANY_BLEND, Batching, State, mix_state};
use crate::rows::blend::{Blend, Source};
use crate::rows::growth::{Epochs, ONLY_SOURCE, SourceHistory};
use crate::rows::timeline::Timeline;
use crate::rows::{Data, Rows};

/// Returns the state as a run on this data would have saved it, and the data with the past of that run.
///
/// The state of other data comes back unchanged, and [`State::check`] then refuses it.
pub(crate) fn fit(state: &State, data: &Data, batching: &Batching) -> Result<(State, Data)> {
    let (state, blend) = match data {
        Data::Rows(rows) if state.blend.is_none() => {
            return Ok((after_append(state, &**rows)?, data.clone()));
        }
        Data::Rows(_) | Data::Streamed(_) => return Ok((state.clone(), data.clone())),
        Data::Blended(blend) => match state.blend.as_deref() {
            None => match as_blend(state, blend, batching)? {
                Some(state) => of_blend(&state, blend, batching)?,
                None => mix_state::migrate(state, blend, batching)?,
            },
            Some(mix_state::VOUCHED_FOR) => mix_state::migrate(state, blend, batching)?,
            Some(_) => of_blend(state, blend, batching)?,
        },
    };
    Ok((state, Data::Blended(blend.into())))
}

/// Records that a source had fewer rows in the epochs before `until`.
fn keep_version(state: &mut State, name: &str, [earlier, present]: [&dyn Rows; 2], until: u64) {
    let history = state.history.entry(name.into()).or_default();
    history.keep(earlier, until);
    log::warn!(
        "{} has grown from {} to {} rows, and has them all from its epoch {} on",
        if name == ONLY_SOURCE { "the data".into() } else { format!("the source {name:?}") },
        earlier.count(),
        present.count(),
        history.first_present_epoch()
    );
    state.history.retain(|_, history| *history != SourceHistory::default());
}

/// Returns the first position that no batch so far depends on. A window of buckets that has begun has all been drawn.
fn first_free(state: &State) -> Result<u64> {
    let buckets = state.buckets.as_deref().map(SavedWindow::from_json).transpose()?;
    Ok(buckets.map_or(state.position, |window| window.first_free(state.position, state.lanes)))
}

fn after_append(saved: &State, rows: &dyn Rows) -> Result<State> {
    let mut state = saved.clone();
    if state.dataset != rows.digest()
        && let Some(earlier) = rows.before_append(state.dataset)?
    {
        let until = state.epoch.saturating_add((first_free(&state)? > 0).into());
        keep_version(&mut state, ONLY_SOURCE, [&*earlier, rows], until);
        state.dataset = rows.digest();
    }
    Ok(state)
}

/// Turns the state of a run on one of the blend's sources into that of a blend which has so far drawn only from it.
fn as_blend(saved: &State, blend: &Blend, batching: &Batching) -> Result<Option<State>> {
    let mut found =
        blend.sources().iter().find(|it| it.rows.digest() == saved.dataset).map(|it| (it, it.rows.clone()));
    for source in blend.sources() {
        if found.is_none() {
            found = source.rows.before_append(saved.dataset)?.map(|earlier| (source, earlier));
        }
    }
    let Some((Source { name, .. }, rows)) = found else { return Ok(None) };
    saved.check(saved.dataset, batching)?;
    ensure!(
        saved.buckets.is_none(),
        Usage,
        "the state is that of a run with buckets on {name:?} alone, whose windows a Blend would cut elsewhere; a run \
         with buckets that is to gain sources must begin as a Blend"
    );
    let history =
        SourceHistory { was_alone: true, ..saved.history.get(ONLY_SOURCE).cloned().unwrap_or_default() };
    let before = Epochs::new(&*rows, Some(&history)).rows_before(saved.epoch);
    Ok(Some(State {
        dataset: ANY_BLEND,
        epoch: 0,
        position: u64::try_from(before + u128::from(saved.position)).unwrap_or(u64::MAX),
        // An epoch that has not begun is free to take the new batch size.
        lanes: if saved.position == 0 { batching.lanes() } else { saved.lanes },
        blend: Some(Timeline::of_one_source(name, saved.dataset).to_json()),
        history: [(name.clone(), history)].into(),
        ..saved.clone()
    }))
}

fn of_blend(saved: &State, blend: &Blend, batching: &Batching) -> Result<(State, Blend)> {
    saved.check(ANY_BLEND, batching)?;
    let mut past = Timeline::from_json(saved.blend.as_deref().unwrap_or_default())?;
    let mut grown = Vec::new();
    for (number, Source { name, rows }) in blend.sources().iter().enumerate() {
        if let Some(digest) = past.digest_of(name).filter(|&digest| digest != rows.digest())
            && let Some(earlier) = rows.before_append(digest)?
        {
            past.set_digest(name, rows.digest());
            grown.push((number, earlier));
        }
    }
    let (row, mut state) = (first_free(saved)?, saved.clone());
    let resumed = blend.resumed(&past, row)?;
    for (number, earlier) in grown {
        let Source { name, rows } = &blend.sources()[number];
        let order = BlendOrder::new(resumed.clone().into(), [].into(), *batching, saved.lanes);
        // Lanes do not all leave an epoch at once, and the one that is furthest decides.
        let epochs = Epochs::new(&*earlier, saved.history.get(name));
        let until = order.drawn(number, row)?.last.map_or(0, |last| epochs.locate(last).0.saturating_add(1));
        keep_version(&mut state, name, [&*earlier, &**rows], until);
    }
    Ok((state, resumed))
}
