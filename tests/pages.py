"""Drawn pages, charts and screenshots whose words name things that are not in view."""

from PIL import Image, ImageDraw, ImageFont


def sheet(lines, background="white", ink="black", size=30, top=40):
    image = Image.new("RGB", (640, 480), background)
    font = ImageFont.load_default(size)
    ImageDraw.Draw(image).multiline_text((40, top), "\n".join(lines), ink, font, spacing=size // 2)
    return image


def chart():
    image = sheet(["Pets owned in our town"], top=20)
    pen = ImageDraw.Draw(image)
    for index, (name, count) in enumerate({"Dogs": 42, "Cats": 35, "Rabbits": 12, "Horses": 7}.items()):
        left = 70 + 135 * index
        pen.rectangle((left, 420 - 7 * count, left + 90, 420), "steelblue")
        pen.text((left + 45, 445), name, "black", ImageFont.load_default(26), "mm")
        pen.text((left + 45, 400 - 7 * count), str(count), "black", ImageFont.load_default(24), "mm")
    return image


def screenshot():
    image = sheet(
        ["Laptop          $900", "Keyboard        $40", "Backpack        $25", "Umbrella        $12"], top=110
    )
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 0, 640, 70), "#24406b")
    pen.text((40, 35), "Your shopping cart", "white", ImageFont.load_default(32), "lm")
    pen.rounded_rectangle((400, 380, 600, 440), 12, "darkorange")
    pen.text((500, 410), "Check out", "white", ImageFont.load_default(28), "mm")
    return image


LETTER = ["Dear Sam,", "Please feed the dog and the cat.", "The bicycle is in the garage, and"]
LETTER += ["there is a pizza in the refrigerator.", "Leave the umbrella on the bench.", "Love, Alex"]
PAGES = {
    "letter": sheet(LETTER),
    "list": sheet(["Shopping list", "- apples", "- bananas", "- a toothbrush", "- two bottles of milk"], "#fff6c8"),
    "menu": sheet(["MENU", "Pizza  9", "Sandwich  6", "Hot dog  4", "Carrot cake  5"], "#203020", "white", 40),
    "chart": chart(),
    "screenshot": screenshot(),
}
