// The map of partitions: a square for each, on one canvas for each topic. However many partitions
// and topics there are, it has a few dozen elements.

import { address, fill, h, link } from './dom.js'
import { count, whole } from './format.js'

/** @typedef {'F' | 'R' | 'U' | 'W'} Condition */
/** @typedef {{name: string, conditions: string, leaders: number[]}} Mapped */
/** @typedef {{topic: string, partition: number, condition: Condition, leader: number}} Cell */

/** The worst first. Each name is also a class and a colour in the style sheet. */
export const CONDITIONS = { F: 'frozen', R: 'repairing', U: 'under-replicated', W: 'healthy' }

/** Topics beyond this many share one block. */
const MAX_BLOCKS = 40

/** @param {string} topic */
export const isInternal = (topic) => topic === '' || topic.startsWith('(')

/**
 * @param {Mapped} topic
 * @returns {Cell[]}
 */
function cellsOf({ name, conditions, leaders }) {
  const all = /** @type {Condition[]} */ ([...conditions])
  return all.map((condition, partition) => ({
    topic: name,
    partition,
    condition,
    leader: leaders[partition],
  }))
}

/**
 * Each condition has a shape as well as a colour.
 *
 * @param {HTMLCanvasElement} canvas
 * @param {Cell[]} cells
 * @param {number} columns
 * @param {number} pitch
 */
function paint(canvas, cells, columns, pitch) {
  const [width, height] = [columns * pitch, Math.ceil(cells.length / columns) * pitch]
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio })
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` })
  const pen = canvas.getContext('2d')
  if (!pen) return
  pen.scale(devicePixelRatio, devicePixelRatio)
  const [style, side] = [getComputedStyle(document.body), pitch - Math.ceil(pitch / 8)]
  for (const [condition, name] of Object.entries(CONDITIONS)) {
    pen.fillStyle = style.getPropertyValue(`--${name}`)
    cells.forEach((cell, i) => {
      if (cell.condition !== condition) return
      const [x, y] = [(i % columns) * pitch, Math.floor(i / columns) * pitch]
      if (pitch < 12) return pen.fillRect(x, y, side, side)
      pen.beginPath()
      pen.roundRect(x, y, side, side, condition === 'R' ? side : 3)
      pen.fill()
      if (condition === 'F' || condition === 'U') {
        const bars =
          condition === 'F'
            ? [
                [0.28, 0.25, 0.16, 0.5],
                [0.56, 0.25, 0.16, 0.5],
              ]
            : [[0.25, 0.42, 0.5, 0.16]]
        for (const [a, b, c, d] of bars)
          pen.clearRect(x + a * side, y + b * side, c * side, d * side)
      }
    })
  }
}

/**
 * @param {Node | string} label
 * @param {Cell[]} cells
 * @param {{width: number, pitch: number, pointed: HTMLElement}} map
 */
function block(label, cells, { width, pitch, pointed }) {
  const columns = Math.max(1, Math.min(cells.length, Math.floor(width / pitch)))
  const frozen = cells.filter((cell) => cell.condition === 'F').length
  const summary = `${count(cells.length, 'partition')}, ${whole(frozen)} frozen`
  const canvas = h('canvas', { role: 'img', 'aria-label': summary })
  paint(canvas, cells, columns, pitch)
  /** @type {(event: MouseEvent) => Cell | undefined} */
  const under = ({ offsetX, offsetY }) =>
    cells[Math.floor(offsetY / pitch) * columns + Math.floor(offsetX / pitch)]
  canvas.addEventListener('mousemove', (event) => {
    const cell = under(event)
    const leader = cell?.leader ? `, led by node ${cell.leader}` : ''
    fill(pointed, cell && `${cell.topic}/${cell.partition}: ${CONDITIONS[cell.condition]}${leader}`)
  })
  canvas.addEventListener('mouseleave', () => fill(pointed))
  canvas.addEventListener('click', (event) => {
    const cell = under(event)
    if (!cell || isInternal(cell.topic)) return
    location.hash = address('topic', { topic: cell.topic, partition: cell.partition })
  })
  return h('div', 'block', h('div', 'label', label), canvas)
}

/**
 * @param {Mapped[]} topics
 * @param {number} width In pixels.
 * @param {HTMLElement} pointed Describes the square under the pointer.
 */
export function partitionMap(topics, width, pointed) {
  const total = topics.reduce((sum, topic) => sum + topic.conditions.length, 0)
  const map = { width, pointed, pitch: total <= 400 ? 22 : total <= 2500 ? 14 : 7 }
  const blocks = topics.slice(0, MAX_BLOCKS).map((topic) => {
    const label = isInternal(topic.name)
      ? topic.name
      : link('topic', { topic: topic.name }, topic.name)
    return block(label, cellsOf(topic), map)
  })
  const rest = topics.slice(MAX_BLOCKS)
  if (rest.length) blocks.push(block(count(rest.length, 'more topic'), rest.flatMap(cellsOf), map))
  return blocks
}
