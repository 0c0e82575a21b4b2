// The charts of throughput and commit latency, from the nodes' running totals.

import { h, svg } from './dom.js'
import { brief, duration, size } from './format.js'

/** @typedef {{records: number, bytes: number, failed: number, commits: number[]}} Activity */
/** @typedef {{id: number, activity: Activity | null}} Source */
/** @typedef {{at: number, records: number, bytes: number, failed: number, p50: number, p99: number}} Sample */
/** @typedef {{field: keyof Sample, label: string, kind: string}} Series */

const SPAN_MS = 60_000
/** Totals further apart than this would hide what happened in between. */
const MAX_STEP_MS = 15_000
const FIRST_BOUND_MS = 0.25
const [WIDTH, HEIGHT] = [600, 100]

/** @type {Sample[]} */
let samples = []
/** @type {{at: number, nodes: Source[]}} */
let last = { at: -Infinity, nodes: [] }

/**
 * Estimated within its bucket, as Prometheus does. NaN if nothing committed.
 *
 * @param {number[]} buckets
 * @param {number} fraction
 */
function quantile(buckets, fraction) {
  let rank = fraction * buckets.reduce((a, b) => a + b, 0)
  for (const [i, held] of buckets.entries()) {
    const bound = FIRST_BOUND_MS * 2 ** i
    const floor = i === 0 ? 0 : bound / 2
    if (held > 0 && rank <= held) return floor + ((bound - floor) * rank) / held
    rank -= held
  }
  return NaN
}

/** @param {Source[]} nodes */
export function record(nodes) {
  const at = performance.now()
  const sample = { at, records: 0, bytes: 0, failed: 0 }
  /** @type {number[]} */
  const commits = []
  for (const { id, activity: now } of nodes) {
    const before = last.nodes.find((it) => it.id === id)?.activity
    // A node that has restarted counts from zero again.
    if (!now || !before || now.bytes < before.bytes || now.failed < before.failed) continue
    for (const field of /** @type {const} */ (['records', 'bytes', 'failed'])) {
      sample[field] += (1000 * (now[field] - before[field])) / (at - last.at)
    }
    now.commits.forEach((n, i) => (commits[i] = (commits[i] ?? 0) + n - before.commits[i]))
  }
  samples = samples.filter((it) => at - it.at <= SPAN_MS)
  if (at - last.at > MAX_STEP_MS) samples = []
  else samples.push({ ...sample, p50: quantile(commits, 0.5), p99: quantile(commits, 0.99) })
  last = { at, nodes }
}

/**
 * The least of 1, 2, 5, 10, 20 and so on that is at least `value`.
 *
 * @param {number} value
 */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value))
  return unit * ([1, 2, 5].find((step) => step * unit >= value) ?? 10)
}

/**
 * @param {string} title
 * @param {Series[]} series
 * @param {(value: number) => string} format
 * @param {string | false} [note]
 */
function chart(title, series, format, note) {
  const values = series.flatMap(({ field }) => samples.map((it) => it[field] || 0))
  const top = ceiling(Math.max(1, ...values))
  const x = (/** @type {Sample} */ it) => WIDTH * (1 - (last.at - it.at) / SPAN_MS)
  const lines = series.flatMap(({ field, kind }, place) => {
    const steps = samples.map((it, i) => {
      if (Number.isNaN(it[field])) return ''
      const point = `${x(it)} ${HEIGHT * (1 - it[field] / top)}`
      return i > 0 && !Number.isNaN(samples[i - 1][field]) ? `L${point}` : `M${point}h0`
    })
    const line = svg('path', { class: `line ${kind}`, d: steps.join('') })
    if (place > 0 || !steps.length || steps.includes('')) return [line]
    const area = `${steps.join('')}V${HEIGHT}H${x(samples[0])}Z`
    return [svg('path', { class: `area ${kind}`, d: area }), line]
  })
  const figures = series.map(({ field, label, kind }) => {
    const value = samples.at(-1)?.[field] ?? NaN
    return h('span', `figure ${kind}`, h('b', '', Number.isNaN(value) ? '–' : format(value)), label)
  })
  const frame = {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
    preserveAspectRatio: 'none',
    'aria-hidden': true,
  }
  const grid = svg('path', {
    class: 'grid',
    d: [0, 0.5, 1].map((y) => `M0 ${y * HEIGHT}H${WIDTH}`).join(''),
  })
  return h(
    'section',
    'card chart',
    h('h2', '', title),
    h('div', 'figures', figures, note && h('span', 'figure', note)),
    h('div', 'plot', h('span', 'top', format(top)), svg('svg', frame, grid, lines)),
    h('div', 'axis', h('span', '', 'a minute ago'), h('span', '', 'now')),
  )
}

export function charts() {
  const now = samples.at(-1)
  const failing =
    now && now.failed > 0 ? ` · ${brief(now.failed)} batches/s refused or unknown` : ''
  /** @type {Series[]} */
  const latencies = [
    { field: 'p50', label: 'median', kind: 'first' },
    { field: 'p99', label: '99th percentile', kind: 'second' },
  ]
  return [
    chart(
      'Throughput',
      [{ field: 'records', label: 'records/s', kind: 'first' }],
      brief,
      now && `${size(now.bytes)}/s${failing}`,
    ),
    chart('Commit latency', latencies, duration),
  ]
}
