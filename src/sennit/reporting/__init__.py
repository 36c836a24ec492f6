"""What people read: terminal views, contact sheets and the HTML report. Users' text stays text in all of them."""
