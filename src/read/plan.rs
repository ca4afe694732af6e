//! From what is wanted of each record to tasks of even size, in the sources' order.

use std::sync::Mutex;

use super::cutting::Bounds;
use super::{Check, Sources, Tile, Tuning, Work};
use crate::Result;
use crate::record::{DEFLATED, Record};

/// The output of one task: whole huge pages, so that only one thread touches each.
const TASK_BYTES: u64 = 4 << 20;
/// Copying this much costs more than reading a record's header by itself does.
const WORTH_A_READ: u64 = 32 << 10;

/// What one thread does with one source. It is taken when it is begun.
pub(super) struct Task<'w, 'a> {
    pub source: usize,
    pub step: Option<Step<'w, 'a>>,
}

pub(super) enum Step<'w, 'a> {
    /// Small neighbouring records, read at once, and the position of the first in the work.
    Run(usize, &'w mut [Work<'a>]),
    Inflate(usize, &'w mut Work<'a>),
    /// Part of a large record. A `checked` part is dense, and contributes to the record's CRC.
    Part {
        large: usize,
        tile: Tile<'a>,
        checked: bool,
    },
    /// Bytes of a large record that only its CRC needs.
    Check {
        large: usize,
        offset: u64,
        length: u64,
    },
    /// All the steps of a serial source.
    Series(Vec<Step<'w, 'a>>),
}

/// A record that is read in parts.
pub(super) struct Large<'a> {
    pub position: usize,
    pub record: &'a Record,
    pub check: Option<Check>,
    /// Where its content starts, once a task has found out.
    pub start: Mutex<Option<u64>>,
}

#[derive(Default)]
pub(super) struct Plan<'w, 'a> {
    pub tasks: Vec<Task<'w, 'a>>,
    pub large: Vec<Large<'a>>,
    /// The bytes to write, and to read only for a check.
    pub total: u64,
}

impl Work<'_> {
    fn output_size(&self) -> u64 {
        self.tiles.iter().map(Tile::output_size).sum()
    }

    pub(super) fn weight(&self) -> u64 {
        if self.tiles.is_empty() { self.record.size } else { self.output_size() }
    }

    /// Whether, having no neighbour to share a read with, it is best read straight into its output.
    fn is_read_in_place(&self, tuning: &Tuning) -> bool {
        let [tile] = &self.tiles[..] else { return false };
        self.record.method != DEFLATED
            && !tuning.serial
            && tile.conversion().is_copy()
            && tile.is_dense()
            && !tile.is_transposed()
            && tile.extent() >= WORTH_A_READ.max(tuning.gap)
            && tile.extent() == self.record.size
    }

    /// Whether it is small, and what is not wanted of it is no more than a gap.
    fn is_read_whole(&self, tuning: &Tuning) -> bool {
        let Record { start, end, size, .. } = *self.record;
        let whole = match self.check {
            Some(check) => check.start == 0 && check.end == size,
            None => self.tiles.iter().map(Tile::coverage).sum::<u64>() + tuning.gap >= size,
        };
        whole
            && end - start <= tuning.block
            && self.output_size() <= TASK_BYTES.max(tuning.block * 8)
    }
}

/// How many of the first records one read can serve.
fn run_length(works: &[Work], tuning: &Tuning) -> usize {
    let (first, mut end) = (&works[0], works[0].record.start);
    let joins = |work: &&Work| {
        let gap = work.record.start.checked_sub(std::mem::replace(&mut end, work.record.end));
        work.source == first.source
            && gap.is_some_and(|gap| gap <= tuning.gap)
            && work.record.end - first.record.start <= tuning.block
            && work.is_read_whole(tuning)
    };
    works.iter().take_while(joins).count()
}

pub(super) fn plan<'w, 'a>(
    mut works: &'w mut [Work<'a>],
    sources: Sources,
) -> Result<Plan<'w, 'a>> {
    let (mut plan, mut position) = (Plan::default(), 0);
    while let Some(&Work { source, record, .. }) = works.first() {
        let tuning = &sources[source].1;
        let length = match run_length(works, tuning) {
            1 if works[0].is_read_in_place(tuning) => 0,
            length => length,
        };
        let taken;
        (taken, works) = works.split_at_mut(length.max(1));
        if length > 0 {
            plan.total += taken.iter().map(Work::weight).sum::<u64>();
            plan.add(source, tuning, Step::Run(position, taken))?;
        } else if record.method == DEFLATED {
            plan.total = plan.total.saturating_add(taken[0].weight());
            plan.add(source, tuning, Step::Inflate(position, &mut taken[0]))?;
        } else {
            plan.add_large(position, &mut taken[0], tuning)?;
        }
        position += length.max(1);
    }
    Ok(plan)
}

impl<'w, 'a> Plan<'w, 'a> {
    fn add(&mut self, source: usize, tuning: &Tuning, step: Step<'w, 'a>) -> Result<()> {
        if let Some(Task { source: last, step: Some(Step::Series(steps)) }) = self.tasks.last_mut()
            && *last == source
        {
            steps.try_reserve(1)?;
            steps.push(step);
        } else {
            let step = Some(if tuning.serial { Step::Series(vec![step]) } else { step });
            self.tasks.try_reserve(1)?;
            self.tasks.push(Task { source, step });
        }
        Ok(())
    }

    fn add_large(&mut self, position: usize, work: &mut Work<'a>, tuning: &Tuning) -> Result<()> {
        let (large, source, record) = (self.large.len(), work.source, work.record);
        let check = work.check.filter(|_| record.check_readable().is_ok());
        let (total, mut unchecked) = (self.total, check.map_or(0..0, |at| at.start..at.end));
        work.tiles.sort_unstable_by_key(Tile::offset);
        for tile in std::mem::take(&mut work.tiles) {
            let (start, end) = (tile.offset(), tile.offset() + tile.extent());
            let checked = tile.is_dense() && unchecked.start <= start && end <= unchecked.end;
            if checked {
                self.add_checks(source, unchecked.start..start, tuning)?;
                unchecked.start = end;
            }
            self.total += tile.output_size();
            let (from, to) = (tile.conversion().from.width(), tile.conversion().to.width());
            let elements = (TASK_BYTES / to as u64).max(tuning.block / from as u64);
            tile.cut(Bounds { extent: u64::MAX, gap: u64::MAX, elements }, &mut |tile| {
                self.add(source, tuning, Step::Part { large, tile, checked })
            })?;
        }
        self.add_checks(source, unchecked, tuning)?;
        // Even a record of which nothing is read has its header checked.
        if self.total == total {
            self.add(source, tuning, Step::Check { large, offset: 0, length: 0 })?;
        }
        self.large.try_reserve(1)?;
        self.large.push(Large { position, record, check, start: Mutex::new(None) });
        Ok(())
    }

    /// For the large record that is being added.
    fn add_checks(
        &mut self,
        source: usize,
        bytes: std::ops::Range<u64>,
        tuning: &Tuning,
    ) -> Result<()> {
        let (large, step, end) = (self.large.len(), TASK_BYTES.max(tuning.block), bytes.end);
        for offset in bytes.step_by(step as usize) {
            let length = step.min(end - offset);
            self.total += length;
            self.add(source, tuning, Step::Check { large, offset, length })?;
        }
        Ok(())
    }
}
