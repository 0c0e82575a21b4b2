// Numbers, times and users' text, as people read them.

const WHOLE = new Intl.NumberFormat('en-US')
const BRIEF = new Intl.NumberFormat('en-US', { notation: 'compact', maximumSignificantDigits: 3 })

/** @param {number} n */
export const whole = (n) => WHOLE.format(n)

/** @param {number} n */
export const brief = (n) => BRIEF.format(n)

/**
 * @param {number} n
 * @param {string} noun
 */
export const count = (n, noun) => `${whole(n)} ${noun}${n === 1 ? '' : 's'}`

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, bytes)) / 10))
  const scaled = bytes / 1024 ** power
  return `${scaled.toFixed(power && scaled < 10 ? 1 : 0)} ${['B', 'KiB', 'MiB', 'GiB'][power]}`
}

/** @param {number} ms */
export const duration = (ms) => (ms < 1000 ? `${brief(ms)} ms` : `${brief(ms / 1000)} s`)

/**
 * In UTC. A producer chooses its timestamps, so one may be no date at all.
 *
 * @param {number} ms
 */
export function time(ms) {
  const date = new Date(ms)
  return Number.isNaN(date.getTime())
    ? String(ms)
    : date.toISOString().replace('T', ' ').slice(0, -1)
}

/**
 * Spells out the characters that would be invisible, or would reorder the text around them.
 *
 * @param {string} text
 */
export function visible(text) {
  const spell = (/** @type {string} */ it) => `\\u${it.charCodeAt(0).toString(16).padStart(4, '0')}`
  return text.replace(/(?![\n\t])[\p{Cc}\p{Bidi_Control}\u200b\ufeff]/gu, spell)
}
