// The record browser. Invariant: records are never shown without the offset that they hold as of,
// and where offsets are left out, a row says so.

import { get, keepFresh } from './api.js'
import { address, badge, button, empty, fill, h, link } from './dom.js'
import { count, size, time, visible } from './format.js'
import { coloured } from './json.js'

/**
 * @typedef {{form: 'text' | 'hex', text: string, cut: boolean, bytes: number, schema?: {subject: string, version: number}, problem?: string}} Payload
 * @typedef {{offset: number, timestamp: number, key: Payload | null, value: Payload | null, headers: {key: Payload, value: Payload | null}[], headerCount: number}} Stored
 * @typedef {{records: Stored[], gaps: {offset: number, end: number, kind: string}[], first: number, next: number, start: number, asOf: number, frozen: boolean}} Page
 * @typedef {{topic: string, partition: number}} Place
 */

const PAGE_RECORDS = 25
const TAIL_ROWS = 200

/** @type {Record<string, string>} */
const GAPS = {
  compacted: 'compacted away',
  marker: "a transaction's marker",
  aborted: 'an aborted transaction',
  absent: 'absent from the source of an import',
}

/** @param {Payload | null} payload */
function inline(payload) {
  if (!payload?.text) return h('i', 'muted', payload ? 'empty' : 'null')
  return h(
    'code',
    '',
    payload.form === 'hex' && badge('', 'hex'),
    visible(payload.text.slice(0, 400)),
  )
}

/**
 * @param {string} name
 * @param {Payload | null} payload
 */
function inFull(name, payload) {
  if (!payload) return false
  const { schema, problem, bytes, cut, form, text } = payload
  const facts = [size(bytes), form === 'hex' && ', in hexadecimal', cut && ', cut short here']
  const source = schema
    ? [' · ', link('subject', schema, `${visible(schema.subject)} v${schema.version}`)]
    : []
  return h(
    'div',
    '',
    h('h3', '', name, h('span', 'muted', facts, source)),
    problem && h('p', 'problem', `Not decoded: ${problem}`),
    h('pre', '', coloured(text)),
  )
}

/**
 * @param {Place} place
 * @param {Stored} record
 */
function drawRecord(place, { offset, timestamp, key, value, headers, headerCount }) {
  const cells = [
    h('b', '', offset),
    h('span', 'muted', time(timestamp)),
    inline(key),
    inline(value),
  ]
  const row = h('details', 'record', h('summary', 'columns', cells))
  const unfold = () => {
    const listed = headers.map((it) => h('div', '', inline(it.key), ': ', inline(it.value)))
    const note = headerCount > headers.length && `the first ${headers.length} of ${headerCount}`
    const links = [
      link('lineage', { ...place, offset }, 'Why? What it was made from'),
      link('topic', { ...place, offset }, 'Link to this record'),
    ]
    const heads =
      listed.length > 0 && h('div', '', h('h3', '', 'Headers', h('span', 'muted', note)), listed)
    row.append(
      h(
        'div',
        'unfolded',
        inFull('Key', key),
        inFull('Value', value),
        heads,
        h('div', 'toolbar', links),
      ),
    )
  }
  row.addEventListener('toggle', unfold, { once: true })
  return row
}

/**
 * @param {number} from
 * @param {number} to
 * @param {string} why
 */
function gap(from, to, why) {
  return from < to ? [h('div', 'gap', `${count(to - from, 'offset')} from ${from}: ${why}`)] : []
}

/**
 * @param {Place} place
 * @param {Page} page
 */
function drawRows(place, { records, gaps }) {
  const all = [...records, ...gaps].sort((a, b) => a.offset - b.offset)
  return all.flatMap(
    /** @returns {HTMLElement[]} */ (it) =>
      'kind' in it ? gap(it.offset, it.end, GAPS[it.kind] ?? 'no record') : [drawRecord(place, it)],
  )
}

/** @param {Page} page */
function drawAsOf({ asOf, frozen }) {
  const meaning = frozen
    ? 'The partition has no leader. This is the last end known to be committed.'
    : 'Everything before this offset is committed.'
  return h(
    'span',
    { class: `badge ${frozen ? 'frozen' : 'healthy'}`, title: meaning },
    frozen && 'frozen, ',
    'as of offset ',
    h('b', '', asOf),
  )
}

/**
 * The form that goes to a partition, at an offset or a time.
 *
 * @param {Place} place
 * @param {URLSearchParams} params
 */
function seeker({ topic, partition }, params) {
  const number = h('input', { type: 'number', min: 0, value: partition, required: true })
  const since = params.has('time') && time(Number(params.get('time')))
  const from = h('input', {
    placeholder: 'offset, or time in UTC',
    value: params.get('offset') ?? since,
  })
  const form = h(
    'form',
    'toolbar',
    h('label', '', 'Partition', number),
    h('label', '', 'From', from),
    h('button', '', 'Go'),
  )
  from.addEventListener('input', () => from.setCustomValidity(''))
  form.addEventListener('submit', (event) => {
    event.preventDefault()
    const [text, place] = [from.value.trim(), { topic, partition: number.value }]
    const isZoned = /T.*(Z|[+-]\d\d:\d\d)$/.test(text.replace(' ', 'T'))
    const at = /^\d{4}-\d\d-\d\d/.test(text)
      ? Date.parse(text.replace(' ', 'T') + (isZoned ? '' : 'Z'))
      : NaN
    if (/^\d*$/.test(text)) location.hash = address('topic', { ...place, offset: text || null })
    else if (!Number.isNaN(at)) location.hash = address('topic', { ...place, time: at })
    else {
      from.setCustomValidity('Give an offset, or a time such as 2026-01-31 14:05.')
      from.reportValidity()
    }
  })
  return form
}

/**
 * @param {Place} place
 * @param {Page} page
 */
function pager(place, { first, next, start, asOf }) {
  /** @type {[label: string, offset: number | null, isOpen: boolean][]} */
  const steps = [
    ['Earliest', start, first > start],
    ['← Older', Math.max(start, first - PAGE_RECORDS), first > start],
    ['Newer →', next, next < asOf],
    ['Latest', null, next < asOf],
  ]
  return steps.map(([label, offset, isOpen]) =>
    isOpen ? link('topic', { ...place, offset }, label) : h('span', 'muted', label),
  )
}

/**
 * @param {import('./api.js').Visit} visit
 * @param {string} topic
 * @param {number} partition
 */
export function recordBrowser({ params, signal }, topic, partition) {
  const [place, tail] = [{ topic, partition }, params.has('tail')]
  const [asOf, rows, pages] = [
    h('span', 'as-of'),
    h('div', { class: 'rows', tabindex: 0 }),
    h('div', 'toolbar'),
  ]
  /** @type {Page | undefined} */
  let last
  const toggle = button(tail ? 'Pause' : 'Live tail', () => {
    const offset = tail && last ? Math.max(last.start, last.next - PAGE_RECORDS) : null
    location.hash = address('topic', { ...place, offset, tail: !tail })
  })
  toggle.classList.toggle('live', tail)
  const headings = h(
    'div',
    'columns headings',
    ['Offset', 'Time (UTC)', 'Key', 'Value'].map((it) => h('span', '', it)),
  )
  const body = h('div', '', headings, rows, pages)
  keepFresh(body, signal, async () => {
    const from = last
      ? { offset: last.next, tail }
      : { offset: params.get('offset'), time: params.get('time') }
    /** @type {Page} */
    const page = await get('console/api/records', { ...place, ...from }, signal)
    const isAtBottom = rows.scrollHeight - rows.scrollTop - rows.clientHeight < 40
    rows.querySelector('.empty')?.remove()
    rows.append(
      ...gap(last?.next ?? page.first, page.first, 'passed over to keep up'),
      ...drawRows(place, page),
    )
    while (rows.childElementCount > TAIL_ROWS) rows.firstElementChild?.remove()
    const none = page.frozen
      ? 'No replica that is up knows of a record here.'
      : 'No records here yet.'
    if (!rows.childElementCount) rows.append(empty(none))
    if (isAtBottom && (tail || !(params.has('offset') || params.has('time'))))
      rows.scrollTop = rows.scrollHeight
    fill(asOf, drawAsOf(page))
    if (!tail) fill(pages, pager(place, page))
    last = page
    return tail ? 'again' : 'done'
  })
  return h('section', 'card', h('div', 'toolbar', seeker(place, params), toggle, asOf), body)
}
