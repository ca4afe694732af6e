//! From what is wanted of each record to tasks of even size, in the source's order.

use std::sync::Mutex;

use super::cutting::Bounds;
use super::{Tile, Tuning, Work};
use crate::Result;
use crate::record::{DEFLATED, Record};

/// The output of one task: whole huge pages, so that only one thread touches each.
const TASK_BYTES: u64 = 4 << 20;

pub(super) enum Task<'a> {
    /// Small neighbouring records, read at once, each with its position in the work.
    Run(Vec<(usize, Work<'a>)>),
    Inflate(usize, Box<Work<'a>>),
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
}

/// A record that is read in parts.
pub(super) struct Large<'a> {
    pub position: usize,
    pub record: &'a Record,
    pub check: bool,
    /// Where its content starts, once a task has found out.
    pub start: Mutex<Option<u64>>,
}

#[derive(Default)]
pub(super) struct Plan<'a> {
    pub tasks: Vec<Task<'a>>,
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

    fn is_small_and_whole(&self, tuning: &Tuning) -> bool {
        let Record { start, end, size, .. } = *self.record;
        let whole = self.check || self.tiles.iter().map(Tile::coverage).sum::<u64>() >= size;
        whole
            && end - start <= tuning.block
            && self.output_size() <= TASK_BYTES.max(tuning.block * 8)
    }
}

pub(super) fn plan<'a>(mut works: Vec<Work<'a>>, tuning: &Tuning) -> Result<Plan<'a>> {
    let mut order: Vec<_> = works.iter().map(|work| work.record.start).zip(0..).collect();
    order.sort_unstable();
    let mut plan = Plan::default();
    for (_, position) in order {
        let work = &mut works[position];
        let work = Work { tiles: std::mem::take(&mut work.tiles), ..*work };
        if work.is_small_and_whole(tuning) {
            plan.total += work.weight();
            plan.add_small(position, work, tuning);
        } else if work.record.method == DEFLATED {
            plan.total += work.weight();
            plan.tasks.push(Task::Inflate(position, Box::new(work)));
        } else {
            plan.add_large(position, work, tuning)?;
        }
    }
    Ok(plan)
}

impl<'a> Plan<'a> {
    fn add_small(&mut self, position: usize, work: Work<'a>, tuning: &Tuning) {
        if let Some(Task::Run(run)) = self.tasks.last_mut()
            && let (Some((_, first)), Some((_, last))) = (run.first(), run.last())
            && work.record.start.checked_sub(last.record.end).is_some_and(|gap| gap <= tuning.gap)
            && work.record.end - first.record.start <= tuning.block
        {
            run.push((position, work));
        } else {
            self.tasks.push(Task::Run(vec![(position, work)]));
        }
    }

    fn add_large(&mut self, position: usize, mut work: Work<'a>, tuning: &Tuning) -> Result<()> {
        let (large, record) = (self.large.len(), work.record);
        let check = work.check && record.crc != 0 && record.check_readable().is_ok();
        let (first_task, mut checked_to) = (self.tasks.len(), 0);
        work.tiles.sort_by_key(Tile::offset);
        for tile in work.tiles {
            let checked = check && tile.is_dense() && tile.offset() >= checked_to;
            if checked {
                self.add_checks(large, checked_to, tile.offset(), tuning);
                checked_to = tile.offset() + tile.extent();
            }
            self.total += tile.output_size();
            let (from, to) = (tile.conversion().from.width(), tile.conversion().to.width());
            let elements = (TASK_BYTES / to as u64).max(tuning.block / from as u64);
            tile.cut(Bounds { extent: u64::MAX, gap: u64::MAX, elements }, &mut |tile| {
                self.tasks.try_reserve(1)?;
                self.tasks.push(Task::Part { large, tile, checked });
                Ok(())
            })?;
        }
        if check {
            self.add_checks(large, checked_to, record.size, tuning);
        }
        // Even a record of which nothing is read has its header checked.
        if self.tasks.len() == first_task {
            self.tasks.push(Task::Check { large, offset: 0, length: 0 });
        }
        self.large.push(Large { position, record, check, start: Mutex::new(None) });
        Ok(())
    }

    fn add_checks(&mut self, large: usize, start: u64, end: u64, tuning: &Tuning) {
        let step = TASK_BYTES.max(tuning.block);
        self.total += end - start;
        for offset in (start..end).step_by(step as usize) {
            self.tasks.push(Task::Check { large, offset, length: step.min(end - offset) });
        }
    }
}
