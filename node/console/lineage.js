// A record's lineage as a graph: the record at the left, and to the right of each step, what it
// was made from.

import { get, keepFresh } from './api.js'
import { h, link, svg } from './dom.js'
import { count, time, visible } from './format.js'

/**
 * @typedef {object} Step
 * @property {number | null} parent
 * @property {boolean} reliedOn
 * @property {{topic: string, partition: number, start: number, end: number} | null} span
 * @property {string} cause
 * @property {{group: string, worker: string, time: number, gaveUp: string | null} | null} decider
 * @property {number | null} sameAs
 * @property {import('./records.js').Payload | null} sample
 * @property {string} detail
 */

const [WIDTH, HEIGHT, COLUMN, ROW] = [256, 100, 300, 114]

/** @type {Record<string, string>} */
const CAUSES = {
  produced: 'written by a producer',
  mirrored: 'mirrored to the audit trail',
  empty: 'no records at these offsets',
  removed: 'removed by retention or a trim',
  deleted: 'its topic was deleted',
  expired: 'its decision has expired',
  topic_hidden: 'you may not read this topic',
  group_hidden: 'decided by a group you may not see',
  unavailable: 'cannot be read just now',
  unexplored: 'not followed further',
}

/**
 * Each step's top left corner. A step is level with its first input.
 *
 * @param {Step[]} steps
 * @param {number[][]} inputs
 */
function layOut(steps, inputs) {
  const corners = steps.map(() => ({ x: 0, y: 0 }))
  let rows = 0
  /** @type {(index: number, depth: number) => void} */
  const place = (index, depth) => {
    corners[index] = { x: depth * COLUMN, y: rows * ROW }
    if (!inputs[index].length) rows++
    for (const input of inputs[index]) place(input, depth + 1)
  }
  place(0, 0)
  return corners
}

/**
 * @param {Step} step
 * @param {Step[]} steps
 */
function drawStep({ parent, span, cause, decider: own, sameAs, sample, detail }, steps) {
  const decider = sameAs === null ? own : steps[sameAs].decider
  const place = span && { topic: span.topic, partition: span.partition, offset: span.start }
  const offsets = span && (span.end - span.start > 1 ? `${span.start}–${span.end - 1}` : span.start)
  const name = span && `${span.topic}/${span.partition} @ ${offsets}`
  const how = decider
    ? [
        decider.gaveUp === null ? 'decided by ' : 'given up by ',
        link('group', { group: decider.group }, visible(decider.group)),
      ]
    : (CAUSES[cause] ?? cause)
  const note = visible(
    decider ? (decider.gaveUp ?? `${time(decider.time)} · ${decider.worker}`) : detail,
  )
  const goesOn = place && parent !== null && (cause === 'unexplored' || sameAs !== null)
  const kind = decider || cause === 'mirrored' ? 'first' : cause === 'produced' ? '' : 'unknown'
  return h(
    'div',
    `step ${kind}`,
    h('b', { title: name }, place ? link('topic', place, name) : 'A hidden topic'),
    h('code', '', sample && visible(sample.text)),
    h('span', '', how, goesOn && ' · ', goesOn && link('lineage', place, 'follow')),
    h('span', { class: 'muted', title: note }, note),
  )
}

/** @param {Step[]} steps */
function drawGraph(steps) {
  const inputs = steps.map((_, index) =>
    [...steps.keys()].filter((it) => steps[it].parent === index),
  )
  const corners = layOut(steps, inputs)
  // Outputs of one decision share its inputs.
  const edges = steps.flatMap(({ sameAs }, index) => {
    const from = { x: corners[index].x + WIDTH, y: corners[index].y + HEIGHT / 2 }
    const onward = inputs[sameAs ?? index].filter((input) => corners[input].x > from.x)
    return onward.map((input) => {
      const [x, y] = [corners[input].x, corners[input].y + HEIGHT / 2]
      const bend = (from.x + x) / 2
      const d = `M${from.x + 6} ${from.y - 5}l-6 5l6 5M${from.x} ${from.y}C${bend} ${from.y} ${bend} ${y} ${x} ${y}`
      return svg('path', { d, class: steps[input].reliedOn && 'relied-on' })
    })
  })
  const boxes = steps.map((step, index) => {
    const [box, { x, y }] = [drawStep(step, steps), corners[index]]
    Object.assign(box.style, {
      left: `${x}px`,
      top: `${y}px`,
      width: `${WIDTH}px`,
      height: `${HEIGHT}px`,
    })
    return box
  })
  const width = Math.max(...corners.map((it) => it.x)) + WIDTH
  const height = Math.max(...corners.map((it) => it.y)) + HEIGHT
  return h('div', 'graph scrolls', svg('svg', { width, height, 'aria-hidden': true }, edges), boxes)
}

/** @param {import('./api.js').Visit} visit */
export function lineagePage({ main, params, signal }) {
  const [topic, partition, offset] = ['topic', 'partition', 'offset'].map((it) => params.get(it))
  main.append(h('h1', '', visible(`Why ${topic}/${partition ?? 0} @ ${offset}`)))
  keepFresh(main, signal, async () => {
    /** @type {Step[]} */
    const steps = await get('console/api/lineage', { topic, partition, offset }, signal)
    const key = `${count(steps.length, 'step')}. Each was made from those to its right. A dashed line is a read that a decision relied on, outside its window.`
    main.append(h('p', 'facts muted', key), h('section', 'card', drawGraph(steps)))
    return 'done'
  })
}
